"""Tasks let a model take text or pictures, and give answers that are more than tensors."""
