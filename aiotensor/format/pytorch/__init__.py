"""Reading the files that `torch.save` writes, without running any code that they name.

A file holds a pickle, which describes the tree, and storages, which hold the tensors' bytes. This
package may import `aiotensor.core` and the shared modules of `aiotensor.format`.

- `archive`: the zip layout, which `torch.save` writes by default.
- `legacy`: the older layout, which is not a zip archive.
- `tar`: the first layout, a tar archive.
- `pickles`: interpreting a pickle into inert descriptions of its objects.
- `values`: converting those descriptions into a tree, with the help of the next three.
- `tensors`, `standard_values`, `numpy_values`: recognizing tensors and plain data.
- `unreached`: naming the tensors that are not in the tree.
"""
