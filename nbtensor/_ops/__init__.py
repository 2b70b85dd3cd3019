"""The ops, with one file for each family. Each public function is beside its derivative rule."""
