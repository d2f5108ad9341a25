"""Operations with hand-derived backward passes, on PyTorch's tape."""
