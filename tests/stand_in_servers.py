"""Stand-ins for model servers, on loopback: the routes and fields of vLLM 0.36, SGLang 1.0 and Ollama 0.24.

Behind each is a plain transformers model. Like the real ones, they penalise repeats unless they are told not to.
"""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread

import torch


class StatusError(Exception):
    pass


class OpenAi:
    """Completions only. `faults` are what the next requests for one get instead: a status, or seconds of silence."""

    owner, model_id, takes_ids, penalty = "someone", "/srv/private-folder/tiny", True, "repetition_penalty"

    def __init__(self, model, tokenizer, ctx=4096, cuts=False, key=None, **changes):
        self.model, self.tokenizer, self.ctx, self.cuts, self.key = model, tokenizer, ctx, cuts, key
        self.faults, self.prompts, self.keys, self.port, self.most_at_once = [], [], set(), 0, 0
        self._lock, self._at_once, self.after_each = Lock(), set(), lambda: None
        vars(self).update(changes)

    def __enter__(self):
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                try:
                    status, answer = 200, stand_in.answer(self.path, body, self.headers.get("Authorization"))
                except StatusError as error:
                    status, answer = error.args[0], {"error": {"message": error.args[1]}}
                except Exception as error:
                    status, answer = 500, {"error": {"message": repr(error)}}
                self.send_response(status)
                self.send_header("Retry-After", "0")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self._server.handle_error = lambda *_: None  # A client that has given up.
        self.port = self._server.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}/v1"
        Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, body, authorization):
        self.keys.add(authorization)
        if self.key and authorization != f"Bearer {self.key}":
            raise StatusError(401, f"{authorization} is not the key of {self.url}")
        if not (route := getattr(self, path.replace("/", "_").lstrip("_"), None)):
            raise StatusError(404, "Not Found")
        if self.faults and path.endswith(("completions", "generate")):
            if isinstance(fault := self.faults.pop(0), int):
                raise StatusError(fault, "Try again")
            time.sleep(fault)
        self._at_once.add(id(body))
        self.most_at_once = max(self.most_at_once, len(self._at_once))
        with self._lock, torch.no_grad():
            self._at_once.discard(id(body))
            return route(body)

    def read(self, prompt, most):
        if not (isinstance(prompt, str) or self.takes_ids):
            raise StatusError(400, "prompt must be a string")
        ids = self.tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt
        if len(ids) + most > self.ctx and not self.cuts:
            raise StatusError(400, f"This model's maximum context length is {self.ctx} tokens.")
        self.prompts.append(ids := ids[most - self.ctx :])
        self.after_each()
        return ids

    def write(self, ids, most, settings):
        penalty, is_sampled = float(settings.get(self.penalty, 1.3)), settings.get("temperature", 1) > 0
        options = {"max_new_tokens": most, "repetition_penalty": penalty, "do_sample": is_sampled}
        options["attention_mask"] = torch.ones(1, len(ids))
        written = self.model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()
        reason = "stop" if written[-1] == self.tokenizer.eos_token_id else "length"
        return written, self.tokenizer.decode(written, skip_special_tokens=True), reason

    def log_probabilities(self, ids):
        logits = self.model(torch.tensor([ids])).logits[0, :-1]
        return [None, *logits.log_softmax(-1)[range(len(logits)), ids[1:]].tolist()]

    def v1_models(self, _):
        return {"object": "list", "data": [{"id": self.model_id, "object": "model", "owned_by": self.owner}]}

    def v1_completions(self, body):
        """`echo` is ignored, and the request succeeds."""
        ids = self.read(body["prompt"], body["max_tokens"])
        written, text, reason = self.write(ids, body["max_tokens"], body)
        self.last = ids, written
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(written)}
        return {"choices": [{"text": text, "finish_reason": reason, "logprobs": None}], "usage": usage}


class Vllm(OpenAi):
    owner = "vllm"

    def v1_models(self, body):
        return {"data": [super().v1_models(body)["data"][0] | {"max_model_len": None if self.cuts else self.ctx}]}

    def v1_completions(self, body):
        answer, (ids, written) = super().v1_completions(body), self.last
        if body.get("return_token_ids"):
            answer["choices"][0] |= {"token_ids": written, "prompt_token_ids": ids}
        elif body.get("echo") and body.get("logprobs") is not None:
            answer["choices"][0]["logprobs"] = {"token_logprobs": self.log_probabilities(ids + written)}
        return answer

    def tokenize(self, body):
        if "messages" in body and not self.tokenizer.chat_template:
            raise StatusError(400, "You must provide a chat template")
        text = body.get("prompt") or self.tokenizer.apply_chat_template(
            body["messages"], tokenize=False, add_generation_prompt=body["add_generation_prompt"]
        )
        ids = self.tokenizer(text, add_special_tokens=body.get("add_special_tokens", "prompt" in body))["input_ids"]
        names = self.tokenizer.convert_ids_to_tokens(ids) if body.get("return_token_strs") else None
        return {"tokens": ids, "count": len(ids)} | ({"token_strs": names} if self.owner == "vllm" else {})

    def detokenize(self, body):
        return {"prompt": self.tokenizer.decode(body["tokens"])}


class Sglang(Vllm):
    owner = "sglang"

    def detokenize(self, body):
        return {"text": [self.tokenizer.decode(row, body.get("skip_special_tokens", True)) for row in body["tokens"]]}

    def generate(self, body):
        ids, start = self.read(body["input_ids"], 1), body["logprob_start_len"]
        values = [None, *self.log_probabilities(ids)[start + 1 :]]
        scored = [[value, id, None] for value, id in zip(values, ids[start:], strict=False)]
        return {"text": "", "meta_info": {"prompt_tokens": len(ids), "input_token_logprobs": scored}}


class Ollama(OpenAi):
    """With `cuts` it is an older one, which knows no `truncate` and does not tell its context."""

    owner, model_id, takes_ids, penalty = "library", "tiny:latest", False, "repeat_penalty"
    digest, stop = "first", ()  # Its model's hash, and the stop strings of its Modelfile.
    gives_up = False  # On a reply, as it does after some 30 equal tokens.

    def api_version(self, _):
        return {"version": "0.24.0"}

    def api_tags(self, _):
        return {"models": [{"name": self.model_id, "digest": self.digest}]}

    def api_ps(self, _):
        """A model that has been replaced stays loaded, under its name."""
        context = {} if self.cuts else {"context_length": self.ctx}
        return {"models": [{"name": self.model_id, "digest": "first"} | context]}

    def api_show(self, _):
        return {"model_info": {"general.architecture": "llama", "llama.context_length": 8192}}

    def api_generate(self, body):
        if not body.get("prompt"):
            return {"response": "", "done": True, "done_reason": "load"}
        most = body["options"]["num_predict"]
        ids = self.read(body["prompt"] if body.get("raw") else f"User: {body['prompt']}\nModel:", most)
        written, text, reason = self.write(ids, most, body["options"])
        if self.gives_up and len(written) > 1:
            return {"response": text, "done": False}
        if found := [text.index(stop) for stop in body["options"].get("stop", self.stop) if stop in text]:
            text, reason = text[: min(found)], "stop"
        return {"response": text, "done_reason": reason, "prompt_eval_count": len(ids), "eval_count": len(written)}
