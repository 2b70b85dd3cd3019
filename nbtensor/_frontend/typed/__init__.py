"""The front end of `njit`, which translates Python and NumPy into the typed IR of `_njit`.

Read the files in this order:

1. `translation` drives one translation. `signatures` turns the arguments into the program's parameters, and
   `options` reads the settings of Numba's dispatchers.
2. `frame` interprets statements. `merging` merges variables where control flow joins, as phi nodes do.
3. `library` dispatches operators, attributes and calls. `arrays` has the symbolic arrays on which
   `arithmetic`, `indexing`, `reducing` and `numpy_functions` work. `numpy_loops` and `linalg_loops` have
   the rest of NumPy.
4. `calling` runs a translation on the caller's arrays, and `overlaps` handles arguments that alias.
"""
