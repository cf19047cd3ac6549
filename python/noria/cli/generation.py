"""From a prompt to printed tokens, with transformers."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from noria.errors import NoriaError
from noria.loading.request import Request
from noria.text import first_line, printable, quoted

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # but tab and newline


def generator_class(request: Request, config: Any) -> Any:
    """Return the Auto class that continues or answers text with this model."""
    import transformers

    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
        known = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    else:
        auto, known = transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    # BERT and its kin have a causal class, which their checkpoints were not trained for.
    is_encoder = not config.is_encoder_decoder and not getattr(config, "is_decoder", True)
    is_encoder &= type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_remote = auto.__name__ in (getattr(config, "auto_map", None) or {})
    # Looking the class up imports it, which then does not count as memory that loading took.
    if is_encoder or not (is_remote or known.get(type(config), None)):
        cause = f"a {quoted(config.model_type)} model does not turn text into text"
        raise request.bad("", f"{cause}; use noria.load from Python, or `noria plan`")
    return auto


def load_tokenizer(request: Request, config: Any) -> Any:
    """Return the model's tokenizer."""
    import transformers

    repository = request.repository
    fix = "save the tokenizer beside the model"
    with repository.readable() as folder:
        where = {} if repository.is_local else {"revision": repository.revision}
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder if repository.is_local else repository.name,
                config=config,
                trust_remote_code=request.trust_remote_code,
                **where,
            )
        except Exception as error:  # the tokenizers library raises plain Exceptions
            cause = f"its tokenizer cannot be loaded ({first_line(error)})"
            raise request.bad("", f"{cause}; {fix}") from error
    # Without its files, transformers makes up a tokenizer that knows only the special tokens.
    files = {"tokenizer.json", "tekken.json", *tokenizer.vocab_files_names.values()}
    if tokenizer.vocab_files_names and not any(repository.has(name) for name in files):
        raise request.bad("", f"has no tokenizer; {fix}")
    return tokenizer


def encode(tokenizer: Any, config: Any, prompt: str, count: int) -> tuple[dict[str, Any], int]:
    """Return the model's inputs, and how many of `count` new tokens its context has room for."""
    if not prompt:
        raise NoriaError("--prompt is empty; pass some text")
    if re.search("[\ud800-\udfff]", prompt):  # how Python passes on bytes that it cannot decode
        raise NoriaError("--prompt is not valid UTF-8; convert it")
    if tokenizer.chat_template:
        encoded = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
        )
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    inputs = {name: encoded[name] for name in ("input_ids", "attention_mask") if name in encoded}
    length = inputs["input_ids"].shape[1]
    if length == 0:
        raise NoriaError("--prompt has no tokens; pass some text")
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(context, int) or context <= 0:
        return inputs, count
    if length > context:
        raise NoriaError(
            f"--prompt has {length:,} tokens, and the model takes {context:,}; shorten it"
        )
    return inputs, min(count, context if config.is_encoder_decoder else context - length + 1)


class Printer:
    """A streamer for `generate` that times the tokens, and prints each as it comes."""

    def __init__(self, tokenizer: Any, silent: bool, on_first_token: Callable[[], None]) -> None:
        self.tokens: list[int] = []
        self._tokenizer = tokenizer
        self._silent = silent
        self._on_first_token = on_first_token
        self._times: list[float] = []  # of the prompt, then of each token
        self._printed = 0  # characters
        self._ended = False
        self._saw_prompt = False

    @property
    def text(self) -> str:
        # Cleaning up spaces would change text that has been printed already.
        return str(
            self._tokenizer.decode(
                self.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )

    @property
    def first_token_seconds(self) -> float:
        return self._times[1] - self._times[0]

    @property
    def tokens_per_second(self) -> float:
        """The rate after the first token, which also pays for the prompt, unless it is alone."""
        times = self._times[1:] if len(self._times) > 2 else self._times
        return (len(times) - 1) / (times[-1] - times[0])

    def start(self) -> None:
        """Start the clock."""
        self._times = [time.perf_counter()]

    def put(self, ids: torch.Tensor) -> None:
        if not self._saw_prompt:
            self._saw_prompt = True
            return
        self._times.append(time.perf_counter())
        if not self.tokens:
            self._on_first_token()
        self.tokens += ids.flatten().tolist()
        if not self._silent:
            self._print(self.text.rstrip("\ufffd"))  # a character can span several tokens

    def end(self) -> None:
        if self.tokens and not self._silent and not self._ended:
            self._ended = True
            self._print(self.text + "\n")

    def _print(self, text: str) -> None:
        new = _CONTROL_CHARACTERS.sub(lambda found: printable(found[0]), text[self._printed :])
        self._printed = max(self._printed, len(text))
        encoding = sys.stdout.encoding or "utf-8"
        print(new.encode(encoding, "replace").decode(encoding), end="", flush=True)


def generate(
    model: Any,
    inputs: dict[str, torch.Tensor],
    count: int,
    printer: Printer | None = None,
    *,
    keep_logits: bool,
) -> list[torch.Tensor]:
    """Decode greedily, so that runs repeat. Return each step's logits if they are to be kept."""
    if printer is not None:
        printer.start()
    output = model.generate(
        **{name: tensor.to(model.device) for name, tensor in inputs.items()},
        max_new_tokens=count,
        do_sample=False,
        num_beams=1,
        disable_compile=True,
        streamer=printer,
        output_logits=keep_logits,
        return_dict_in_generate=True,
    )
    return [step.cpu() for step in output.logits or ()]
