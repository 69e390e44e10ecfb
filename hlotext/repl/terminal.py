"""The REPL on a terminal: editing, history, completion, colour and paging."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from prompt_toolkit.styles import Style
from pygments import token
from pygments.lexer import RegexLexer
from rich.console import Console
from rich.syntax import Syntax
from rich.text import Text

from hlotext import __version__
from hlotext.backend.registry import BUILT_IN
from hlotext.ir import dtypes, ops
from hlotext.passes.pipeline import PASSES
from hlotext.repl.commands import COMMANDS, Quit, Reply, attempt
from hlotext.repl.statements import is_complete, statements
from hlotext.repl.workspace import Workspace
from hlotext.syntax.scanner import NAME

_MOST_HIGHLIGHTED = 200_000
"""Characters. Colouring more would hold the prompt up for seconds."""
_LEXERS = {"diff": "diff", "llvm": "llvm", "asm": "gas", "cuda": "cuda"}
_STYLE = {
    **{"pygments.keyword": "ansiblue", "pygments.keyword.type": "ansicyan", "prompt": "bold"},
    **{"pygments.name.function": "ansigreen", "pygments.name.attribute": "ansicyan"},
    **{"pygments.literal.number": "ansiblue", "pygments.comment": "ansibrightblack"},
}


class HloLexer(RegexLexer):
    tokens = {  # noqa: RUF012
        "root": [
            (r"//.*|/\*.*?\*/", token.Comment),
            (r'"(?:[^"\\]|\\.)*"', token.String),
            (r"^:\w+|\b(?:HloModule|ENTRY|ROOT)\b", token.Keyword),
            (rf"\b(?:{'|'.join(dtypes.BY_NAME)})\[[^\]]*\]", token.Keyword.Type),
            (rf"{NAME}(?=\()", token.Name.Function),
            (rf"{NAME}(?==)", token.Name.Attribute),
            (rf"%?{NAME}", token.Name),
            (r"-?\d+\.?\d*(?:e[-+]?\d+)?", token.Number),
            (r"\s+|.", token.Text),
        ]
    }


class _Completer(Completer):
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        line = document.current_line_before_cursor.lstrip()
        command, *words = line.split(" ") if line.startswith(":") else [""]
        if words and (
            command in (":load", ":save", ":inputs", ":view")
            or (command, len(words)) in ((":graph", 1), (":set", 2))
        ):
            yield from PathCompleter(expanduser=True).get_completions(
                Document(words[-1]), complete_event
            )
            return
        start = re.split(r"[^\w.:-]", line)[-1]
        choices = COMMANDS if command and not words else self._choices(command, line)
        yield from (
            Completion(choice, -len(start))
            for choice in dict.fromkeys(choices)
            if choice.startswith(start)
        )

    def _choices(self, command: str, line: str) -> Iterable[str]:
        fixed: dict[str, Iterable[str]] = {
            ":passes": ["all", *PASSES],
            ":device": BUILT_IN,
            ":help": ops.BY_OPCODE,
        }
        if command in fixed:
            return fixed[command]
        state = self._workspace.state
        computations = [
            *state.helpers,
            *(reversed(state.module.computations) if state.module else ()),
        ]
        if re.search(r"\w=[\w.-]*$", line):
            return [computation.name for computation in computations]
        if not command and "(" not in line:
            return ops.BY_OPCODE
        return [i.name for computation in computations for i in computation.instructions]


def _history() -> History:
    folder = platformdirs.user_state_path("hlotext")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "history").touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(folder / "history")


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def accept_or_go_on(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if is_complete(buffer.text) or buffer.text.endswith("\n\n"):
            buffer.validate_and_handle()
        else:
            buffer.insert_text("\n")

    return keys


class Terminal:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._session: PromptSession[str] = PromptSession(
            [("class:prompt", "hlo> ")],
            multiline=True,
            prompt_continuation="...> ",
            key_bindings=_keys(),
            history=_history(),
            completer=_Completer(workspace),
            complete_while_typing=False,
            lexer=PygmentsLexer(HloLexer),
            style=Style.from_dict(_STYLE),
            include_default_pygments_style=False,
        )

    def run(self, text: str) -> int:
        """`text` is entered first."""
        print(f"hlotext {__version__}. Type an instruction, :help or :quit.")
        while True:
            try:
                for number, statement in statements(text.splitlines()):
                    if (reply := attempt(self._workspace, statement, number)) is None:
                        break
                    self._show(reply)
                text = self._session.prompt()
            except KeyboardInterrupt:
                text = ""
            except (EOFError, Quit):
                return 0

    def _show(self, reply: Reply) -> None:
        text = reply.text.rstrip("\n")
        if not text:
            return
        lexer = HloLexer() if reply.language == "hlo" else _LEXERS.get(reply.language)
        if lexer and len(text) < _MOST_HIGHLIGHTED:
            coloured: Text = Syntax("", lexer, theme="ansi_dark").highlight(text)
            coloured.rstrip()
            with self._console.capture() as capture:
                self._console.print(coloured, soft_wrap=True, end="")
            text = capture.get()
        if text.count("\n") + 2 < self._console.height or not _page(text):
            print(text)


def _page(text: str) -> bool:
    pager = os.environ.get("PAGER") or next(filter(shutil.which, ("less", "more")), None)
    if not pager:
        return False
    environment = {"LESS": "FRX", **os.environ}
    with subprocess.Popen(pager, shell=True, stdin=subprocess.PIPE, env=environment) as process:
        with contextlib.suppress(KeyboardInterrupt):
            process.communicate((text + "\n").encode(errors="replace"))
        # Ctrl-C belongs to the pager, which still has the screen.
        while process.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):
                process.wait()
    return process.returncode != 127
