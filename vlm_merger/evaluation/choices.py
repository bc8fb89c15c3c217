"""What an answer says, apart from its form: the option that it chooses, or its text without a lead-in."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from vlm_merger.data.reading.answers import CHOOSE

OptionTexts = dict[str, str]  # their texts by their letters. A text is empty where the prompt does not hold it

# "The correct answer is", "Option:" and the like.
STATED = (
    r"(?:(?:the|my) )?(?:(?:correct|right|best|final|short) )?(?:answer|choice|option)"
    r"(?: ?[:：\n]| [-–—] |(?: is| would be| should be)\b ?:?) ?"
)
CHOSEN = rf"\b(?:{STATED}|I(?: would|'d| will)? (?:choose|pick|select|go with|say) )|答案(?:是|为)?[:：]? ?"
COPULA = r"(?:\b(?:is|are|was|were|shows|be)|'s):? (?:(?:definitely|clearly|probably|most likely) )?"
AFFIRMED = r" (?:because|since|as|is (?:the )?(?:correct|right|answer))\b"
DENIAL = r"\b(?:not|no|never|neither|nor|none|cannot|except|wrong|incorrect|false|unlikely)\b|n['’]t\b"
SENTENCE_END = r"(?<=[.!?。])\s|\n"
LABEL_IN_LINE = re.compile(r"^ *(?:- )?\(?([A-Za-z0-9])[.):] +", re.MULTILINE)
LABEL_IN_TEXT = re.compile(r"(?<!\S)\(?([A-Z])[.):] +")
LABEL_FIRST = re.compile(
    r"(?i:(?:option|choice|letter) )?([(\[]?)([A-Za-z0-9])(?![A-Za-z0-9]|[-'’][A-Za-z0-9]|\.\d|\.\w\.)(.*)", re.S
)


def normalised(text: str) -> str:
    """Case, spacing and a closing full stop do not count."""
    return " ".join(text.casefold().split()).removesuffix(".").removesuffix("。").rstrip()


def without_markup(text: str) -> str:
    """Of Markdown's emphasis and code, and of the boxes that models put around a result."""
    text = re.sub(r"\$?\\boxed\{(?:\\text\{([^{}]*)\}|([^{}]*))\}\$?", r"\1\2", text)
    text = re.sub(r"<answer>(.*?)</answer>", r"Answer: \1", text, flags=re.S)
    return re.sub(r"(?<![\w*])(\*{1,3}|`)(?=\S)([^*`\n]+)(?<=\S)\1(?![\w*])", r"\2", text).strip()


def bare(answer: str) -> str:
    """A free answer without markup, and without a lead-in such as "Answer:"."""
    return re.sub(rf"\A{STATED}", "", without_markup(answer), flags=re.I).strip()


def options_in(question: str) -> OptionTexts:
    """The last list of lettered options in a prompt, on lines of their own or within one. Empty if it has none."""
    ours = question.endswith(CHOOSE)  # as `data prepare` writes it
    listing = question.removesuffix(CHOOSE)
    for label in (LABEL_IN_LINE, LABEL_IN_TEXT):
        found = last_list([match for match in label.finditer(listing) if ours or match[1].isalpha()])
        if len(found) < 2 or not (ours or found[0][1] in "Aa"):
            continue
        ends = [*(match.start() for match in found[1:]), len(listing)]
        texts = [listing[match.end() : end].strip() for match, end in zip(found, ends, strict=True)]
        if not ours:  # an instruction may follow
            texts[-1] = texts[-1].partition("\n")[0]
        if label is LABEL_IN_TEXT:
            texts = [re.sub(r"(?:[,;]|,? or)$", "", text) for text in texts]
        options = {match[1].upper(): text for match, text in zip(found, texts, strict=True)}
        doubled = {letter: re.match(rf"\(?{letter}[.):] +(.+)", text, re.S) for letter, text in options.items()}
        if all(doubled.values()):  # earlier releases wrote "A. A. Green."
            return {letter: match[1] for letter, match in doubled.items() if match}
        return options
    if re.search(r"\b(?:options?|choices?)\b", question, re.I):  # they are in the picture
        return dict.fromkeys(ascii_uppercase[:8], "")
    return {}


def last_list(labels: list[re.Match[str]]) -> list[re.Match[str]]:
    """The labels that rise up to the last one, from an A at the earliest."""
    found = labels[-1:]
    for label in reversed(labels[:-1]):
        if found[0][1] in "Aa" or label[1] >= found[0][1]:
            break
        found.insert(0, label)
    return found


def right_letters(references: Sequence[str], options: OptionTexts) -> list[str]:
    """Empty unless each reference names an option, so that a question with a list in it is not taken for a choice."""
    if len(references) == 3 and references[1].startswith(f"{references[0]}. "):
        references = references[:1]  # `data prepare` adds the option's text, which may look like another's letter
    if not any(options.values()) and max(map(len, references)) > len("(A)"):
        return []
    letters = [chosen_option(reference, options) for reference in references]
    return [letter for letter in letters if letter] if all(letters) else []


def chosen_option(answer: str, options: OptionTexts) -> str | None:
    """The letter that a reader would say was chosen. None for no option, for several, and for a contradiction."""
    if not options:
        return None
    if answer.strip() in options:
        return answer.strip()
    whole = option_with_text(answer, options)
    if whole:
        return whole
    text = re.sub(r"(?<!\w)(__?)([^_\n]+)\1(?!\w)", r"\2", without_markup(answer.rpartition("</think>")[2]))
    text = re.sub(r"[^\S\n]+", " ", text).replace("（", "(").replace("）", ")")
    claims = []
    for lead in re.finditer(CHOSEN, text, re.I):
        if re.search(DENIAL, clause_before(text, lead.start()), re.I):
            continue
        claim = option_at_start(text[lead.end() :], options)
        if "final" in lead[0].casefold():
            return claim
        claims.append(claim)
    if claims and not any(claims):
        return None
    named = {*claims, option_at_start(text, options)} - {None}
    if named:
        return named.pop() if len(named) == 1 else None
    if re.match(r"\(?[A-Z][.):]", text):  # it began with a letter, which did not stand
        return None
    ending = re.search(r"(?:[.!\n]|\b(?:so|thus|therefore|hence),?) *\n*\(?([A-Z])\)?\.?$", text, re.I)
    if ending and ending[1] in options and not re.search(r"^\W*[A-Z]\W*$", text[: ending.start()], re.M):
        return ending[1]  # alone, after the reasons
    return option_in_sentence(text, options)


def option_with_text(text: str, options: OptionTexts) -> str | None:
    """The option whose whole text this is. A letter alone is a letter, also where it is an option's text."""

    def without_article(words: str) -> str:
        return re.sub(r"^(?:an?|the) ", "", normalised(words).strip("\"'“”!"))

    if text.strip(" .()").upper() in options:
        return None
    for form in (str.strip, normalised, without_article):
        found = [letter for letter, option in options.items() if form(option) == form(text) != ""]
        if found:
            return found[0] if len({options[letter] for letter in found}) == 1 else None
    return None


def option_at_start(text: str, options: OptionTexts) -> str | None:
    """Of a text that begins with an option's letter or with its whole text, and does not take that back."""
    text = text.strip().lstrip("\"'“")
    whole = option_with_text(text, options)
    if whole:
        return whole
    label = LABEL_FIRST.match(text)
    if label and label[2].upper() in options:
        letter = label[2].upper()
        rest = label[3]
        is_set_off = re.match(r" ?(?:$|[\n.。:：,;!)\]\"”(–—]|- )", rest)
        is_affirmed = label[2].isupper() and re.match(AFFIRMED, rest)
        if is_set_off or is_affirmed or option_with_text(rest, options) == letter:
            return letter if is_only_choice(letter, rest, options) else None
    first, *others = re.split(rf"{SENTENCE_END}|,? because |, (?=(?:it|there|they|the|this)\b)", text, maxsplit=1)
    named = option_with_text(first, options)
    return named if named and is_only_choice(named, ". ".join([first, *others]), options) else None


def is_only_choice(letter: str, rest: str, options: OptionTexts) -> bool:
    """Whether what follows a choice leaves it the only one."""
    own = options[letter]
    rest = rest.lstrip(' \n.。:：,;!)]"”(–—-')
    named = option_with_text(rest.rstrip(")"), options)
    if named:
        return options[named] == own
    begins_with_own = bool(own) and re.match(rf"{re.escape(own.rstrip('.'))}(?!\w)", rest, re.I)
    if begins_with_own:
        rest = rest[begins_with_own.end() :]
    if re.match(r"[ ,)]*(?:\?|(?:is|would be) (?:not|wrong|incorrect)\b|isn['’]t\b)", rest, re.I):
        return False
    others = "".join(other for other in options if other != letter)
    label = rf"\(?[{others}](?![\w'’-])(?! (?!or\b|and\b)[a-z])"  # with a word after it, an A is the article
    joined = r"\W*(?:(?:or|and|&)\b\W*)?(?:(?:maybe|perhaps|possibly|also) )?(?:option )?"
    if re.search(rf"\bor (?:maybe |perhaps )?(?:option )?{label}", rest):
        return False
    is_explained = re.search(DENIAL, rest, re.I)
    if re.match(joined + label, rest) and not is_explained:
        return False
    if re.search(rf"(?:^ *|\w,? )\(?[{others}][.):] ", rest, re.M) and not is_explained:  # the list, repeated
        return False
    first = re.split(SENTENCE_END, rest, maxsplit=1)[0]
    if mentioned(first, options) <= {letter} or re.search(DENIAL, first, re.I):
        return True
    if re.search(r"\bor\b|^\W*and\b|^ ?[,/] ?\w+\W*$", first, re.I):
        return False
    # "B. The circle is red" contradicts itself. "B, since there are 2 on each side" only has another option's word.
    said = option_with_text(first, options) or option_in_sentence(first, options)
    return bool(begins_with_own) or said is None or options[said] == own


def mentioned(text: str, options: OptionTexts) -> set[str]:
    """The options whose texts stand in it as whole words, but not within another's."""
    found = set()
    text = normalised(text)
    for letter, option in sorted(options.items(), key=lambda item: -len(item[1])):
        if option:
            text, count = re.subn(rf"(?<!\w){re.escape(normalised(option))}(?!\w)", " ", text)
            if count:
                found.add(letter)
    return found


def option_in_sentence(text: str, options: OptionTexts) -> str | None:
    """Of an answer such as "The circle is green.", which affirms one option and no other."""
    named = set()
    for copula in re.finditer(COPULA, text, re.I):
        clause = clause_before(text, copula.start())
        if re.search(rf"{DENIAL}|\b(?:if|whether|or)\b", clause, re.I):
            continue
        letter = option_at_start(text[copula.end() :], options)
        if letter:
            named |= {letter} | mentioned(clause, options)
    return named.pop() if len(named) == 1 else None


def clause_before(text: str, end: int) -> str:
    return re.split(rf"{SENTENCE_END}|[,;]", text[:end])[-1]
