"""What can be shown of the recurrent kernels without a GPU: their work lists, and what they refuse."""
