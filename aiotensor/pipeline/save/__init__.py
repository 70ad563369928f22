"""The save pipeline: from tensors to a committed checkpoint.

This package may import the modules of `aiotensor.pipeline` and the layers below it.

Terms
-----
- A *tensor source* (`blocks.TensorSource`) describes the tree to save, and copies out the bytes of
  its tensors on request. The layers above implement it, for a state in memory and for `convert`.
- An *encoder* comes from the format, and lays out one file as a head, placements and a tail. A
  *placement* is a tensor, with the bytes that come just before it, such as padding or a header.
- A *chunk* is the unit of checksums and encryption, 1 MiB in an `.aiot` file.
- A *block* is the unit of a save: a contiguous range of the file, of up to 8 MiB, that one worker
  fills in one staging buffer. It consists of *block parts*, each a run of whole chunks of one
  tensor. A large tensor spans many blocks, and many small tensors share one.
- The *main file* is the one that a load opens: the only file, or the index of a set of shards.
  Writing it *commits* (or *publishes*) the save, that is, makes the save visible.

A save, step by step
--------------------
1. `options.SaveOptions` validates the caller's options, chooses the format and, for an encrypted
   save, creates the file key.
2. `commit.publish` asks the format for an encoder for each file, and checks for conflicts with
   what is already at the destination.
3. For each file, `blocks.FileProducer` cuts the placements into blocks. A worker *gathers* a
   block's bytes from the tensors into a staging buffer, then checksums and *encrypts* them there.
   For a compressed file or a delta, `coding` encodes them first, against the base from `delta`.
   `pipeline.prefetch` keeps a few blocks in flight, within the budget, and yields them in order.
4. `objects.write_object` passes the head, the blocks and the tail to the driver, which *writes* the
   object completely or not at all. The tail of an `.aiot` file is its index, which holds the
   checksums that were collected from the blocks.
5. `commit` writes any shards first and the main file last. After a success it deletes the files
   that `prune=True` supersedes, and returns a `Receipt`. After a failure it deletes its own shards.
6. `companions` writes the companion files beside the weights, unless the format holds them itself.
"""
