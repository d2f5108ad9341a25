"""GGUF: the container, the models and adapters in it, and Ollama's Modelfile."""
