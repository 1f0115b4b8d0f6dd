"""A model behind vLLM, SGLang, llama-server, Ollama or any server with OpenAI's completions."""
