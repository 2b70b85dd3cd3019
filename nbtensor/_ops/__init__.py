"""The ops, one file a family. Each public function stands beside its derivative rule."""
