"""A Modelfile for Ollama, whose Go template is learned by rendering marked chats with the Jinja one."""

import json
import logging
import re

from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.chat.template import mark
from lora_ffn.data.conversation import with_system
from lora_ffn.data.values import InvalidRow


def modelfile(gguf_name: str, chat: ChatFormat) -> str:
    """For a file beside it. Ollama's own defaults sample and punish repeats, which spoils JSON."""
    lines = [f'FROM "./{gguf_name}"', "PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    stops = chat.tokenizer.convert_ids_to_tokens(chat.stop_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    if template := _go_template(chat):
        lines.append(f'TEMPLATE """{template}"""')
    else:
        logging.getLogger(__name__).warning(
            "The chat template could not be written for Ollama. Add TEMPLATE and SYSTEM to the Modelfile yourself."
        )
    return "\n".join([*lines, ""])


def _around(chat: ChatFormat, *roles: str) -> list[str] | None:
    """The prompt's text before, between and after messages of these roles. None unless it has each once, in order."""
    marks = [mark(number) for number in range(len(roles))]
    messages = [{"role": role, "content": content} for role, content in zip(roles, marks, strict=True)]
    try:
        text = chat.template.render(with_system(messages, chat.options.system), prompt=True)
    except InvalidRow:
        return None
    if chat.encoder.start_ids:  # Ollama adds it
        text = text.removeprefix(chat.tokenizer.bos_token)
    parts = re.split(f"({'|'.join(marks)})", text)
    return parts[::2] if parts[1::2] == marks else None


def _go_template(chat: ChatFormat) -> str | None:
    one, several = _around(chat, "user"), _around(chat, "user", "assistant", "user")
    if not one or not several or one != [several[0], several[-1]]:
        return None
    opening, after_question, after_reply, prompt = map(_go_text, several)
    if system := _around(chat, "system", "user"):
        given = _go_text(system[0]) + "{{ .System }}" + _go_text(system[1])
        opening = "{{ if .System }}" + given + "{{ else }}" + opening + "{{ end }}"
    return "".join(
        [
            opening,
            '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}',
            *("{{ if eq (len (slice $.Messages $i)) 1 }}", prompt, "{{ else }}", after_question, "{{ end }}"),
            *('{{ else if eq .Role "assistant" }}{{ .Content }}', after_reply, "{{ end }}{{ end }}"),
        ]
    )


def _go_text(text: str) -> str:
    """A Go string in ASCII and on one line, so that no text can end the template or add a command to the file."""
    string = re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", json.dumps(text, ensure_ascii=False))
    return f"{{{{ {string} }}}}"
