"""Separates what a model thought from what it said, however the tags were cut."""

import re

_NAMES = r"(?:\w{1,10}:)?(?:think|thinking|thought|reasoning|scratchpad)"
_TAG = rf"</?{_NAMES}>"
_TOKEN = re.compile(
    # A tag in a JSON string, in backticks or spoken of is a quotation.
    r'(?<=[:,\[])[ ]{0,8}"(?:[^"\\\n]|\\.)*+"(?=\s{0,8}[,}\]])'
    rf"|`{_TAG}`|(?<=\w ){_TAG}(?= (?:tag|token|block|element|marker)s?\b| (?:and|or) {_TAG})"
    r"|(?P<fence>```)"
    rf"|(?P<opens><{_NAMES}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel\|>analysis)"
    rf"|(?P<closes></{_NAMES}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>"
    r"|<\|channel\|>final<\|message\|>)",
    re.IGNORECASE,
)
# In an answer that is an XML document, an element of one of these names is its own.
_DOCUMENT = re.compile(rf"\s*+(?!{_TAG})<[?\w]", re.IGNORECASE)


def without_reasoning(text: str) -> str:
    """Return the text without its reasoning.

    A chat template may have opened the block, so all before a lone end tag is reasoning. A reply
    may stop inside the block, so all after a lone start tag is.
    """
    said: list[str] = []
    resumes_at: int | None = 0
    is_fenced = is_example = False
    is_document = _DOCUMENT.match(text) is not None
    for token in _TOKEN.finditer(text):
        if token["fence"] and resumes_at is not None:
            is_fenced, is_example = not is_fenced, False
        elif token["opens"] and (is_fenced or (is_document and "think" not in token[0].lower())):
            is_example = True
        elif token["opens"] and resumes_at is not None:
            said.append(text[resumes_at : token.start()])
            resumes_at = None
        elif token["closes"] and is_example:
            is_example = False
        elif token["closes"]:
            if resumes_at is not None:
                said.clear()
            resumes_at, is_fenced = token.end(), False
    if resumes_at == 0:
        return text
    return "".join([*said, "" if resumes_at is None else text[resumes_at:]]).strip()
