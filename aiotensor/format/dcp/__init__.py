"""Reading the folders that `torch.distributed.checkpoint` (DCP) writes, without unpickling.

A folder has an index, `.metadata`, and data files. The index lists *items*: the chunks of each
tensor, and the values that are not tensors. Each item is a byte range of a data file, and is a
complete `torch.save` archive. This package may import `aiotensor.core`, the shared modules of
`aiotensor.format`, and the formats that the items are stored in.

- `reader`: finding the folder's files, and assembling the tree.
- `index`: decoding the pickle in `.metadata`.
- `items`: parsing the archives inside the data files.
"""
