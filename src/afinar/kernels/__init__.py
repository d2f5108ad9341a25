"""The back ends of the operations in `afinar.autograd`. `backends` chooses among them."""
