"""Renders a chat template as transformers does, and notes which message each stretch of the text was written for.

Comparing the renderings of a conversation's starts cannot tell that, as many templates write a turn differently once
others follow it. So the template's loops are made to report each turn of theirs, which changes none of its output.
"""

from dataclasses import dataclass, field
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer
from transformers.utils.chat_template_utils import _compile_jinja_template

from rows import Message

Span = tuple[int, int]

TRACE = "mbridge_trace"


@dataclass
class Rendering:
    text: str = ""
    turns: dict[int, list[Span]] = field(default_factory=dict)  # by message
    marked: list[tuple[int | None, Span]] = field(default_factory=list)  # {% generation %} blocks, with their message


class Instrument(NodeTransformer):
    def __init__(self) -> None:
        self.loops = 0

    @staticmethod
    def report(event: str, loop: int = 0, *items: nodes.Expr) -> nodes.Node:
        arguments = [nodes.Const(event), nodes.Const(loop), *items]
        return nodes.ExprStmt(nodes.Call(nodes.Name(TRACE, "load"), arguments, [], None, None))

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        if node.recursive:
            return [node]
        self.generic_visit(node)
        self.loops += 1
        targets = [node.target] if isinstance(node.target, nodes.Name) else node.target.find_all(nodes.Name)
        node.body.insert(0, self.report("turn", self.loops, *(nodes.Name(each.name, "load") for each in targets)))
        return [node, self.report("leave", self.loops)]

    def visit_CallBlock(self, node: nodes.CallBlock) -> list[nodes.Node]:
        is_generation = isinstance(node.call.node, nodes.ExtensionAttribute)  # transformers adds no other block
        return [self.report("open"), node, self.report("close")] if is_generation else [node]

    def leave_alone(self, node: nodes.Node) -> nodes.Node:
        """What these write is gathered first, so its place in the text is not known while they run."""
        return node

    visit_Macro = visit_AssignBlock = visit_FilterBlock = leave_alone


class Trace:
    def __init__(self, messages: list[Message]) -> None:
        self.numbers = {id(message): number for number, message in enumerate(messages)}
        self.loops: dict[int, int] = {}  # the message of each running loop over messages, outermost first
        self.position = 0
        self.opened = 0
        self.rendering = Rendering()

    def owner(self) -> int | None:
        return next(reversed(self.loops.values()), None)

    def report(self, event: str, loop: int, *items: Any) -> None:
        if event == "open":
            self.opened = self.position
        elif event == "close":
            self.rendering.marked.append((self.owner(), (self.opened, self.position)))
        else:
            self.loops.pop(loop, None)
            for item in items:
                if id(item) in self.numbers:
                    self.loops[loop] = self.numbers[id(item)]

    def write(self, length: int) -> None:
        start, self.position = self.position, self.position + length
        if length and (owner := self.owner()) is not None:
            spans = self.rendering.turns.setdefault(owner, [])
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            spans.append((start, self.position))


class TracedTemplate:
    def __init__(self, source: str) -> None:
        environment = _compile_jinja_template(source).environment
        tree = Instrument().visit(environment.parse(source))
        self.template = environment.from_string(tree.set_lineno(1).set_environment(environment))

    def render(self, messages: list[Message], variables: dict[str, Any]) -> Rendering:
        trace = Trace(messages)
        chunks = []
        for chunk in self.template.generate({**variables, "messages": messages, TRACE: trace.report}):
            chunks.append(chunk)
            trace.write(len(chunk))
        trace.rendering.text = "".join(chunks)
        return trace.rendering
