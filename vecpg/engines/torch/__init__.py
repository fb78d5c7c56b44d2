"""The engine that uses torch's autograd, for any module on any device."""
