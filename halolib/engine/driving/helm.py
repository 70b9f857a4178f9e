"""Stands between the wire and the loop, which knows only what steering costs.

On the way in, a request's `Steering` becomes a `Steer`, once its schema is compiled. On the way
out, each token gains its log probabilities, and a grammar that gave up gains its reason.
"""

from collections.abc import Callable
from concurrent.futures import Future

from attrs import evolve

from halolib.engine.core.messages import Ending, Output, Request
from halolib.engine.driving.grammars import Grammars
from halolib.engine.driving.steering import Steer
from halolib.engine.requests.faults import BadRequest, Busy
from halolib.engine.wire import Turn, now_ms
from halolib.errors import HaloError
from halolib.text.grammar import Compiled, Grammar


class Helm:
    def __init__(
        self, grammars: Grammars, submit: Callable[[Request], None], send: Callable[[Turn], None]
    ) -> None:
        self._grammars, self._submit, self._send = grammars, submit, send
        self.waiting: dict[int, tuple[Request, Future[Compiled]]] = {}  # for their schemas, by id
        self._steers: dict[int, Steer] = {}

    def submit(self, request: Request) -> None:
        if request.steering is None:
            self._submit(request)
        elif request.steering.schema is None:
            self._start(request, None)
        else:
            try:
                self.waiting[request.id] = request, self._grammars.find(request.steering.schema)
            except Busy:
                self._send(Turn(b"", b"", b"", now_ms(), [(request.id, Ending.REFUSED)]))
            except HaloError as error:
                self._fail(request.id, error)

    def cancel(self, request_id: int) -> None:
        self.waiting.pop(request_id, None)
        self._steers.pop(request_id, None)

    def holds(self, service: int) -> bool:
        """Whether a request of this service waits for its schema."""
        return any(request.service == service for request, _ in self.waiting.values())

    def advance(self) -> None:
        """Pass on the requests whose schemas are ready."""
        for request_id in [i for i, (_, compiled) in self.waiting.items() if compiled.done()]:
            request, compiled = self.waiting.pop(request_id)
            if error := compiled.exception():
                self._fail(request_id, error)
            else:
                self._start(request, Grammar(compiled.result(), request.stop_token_ids))

    def report(self, output: Output) -> None:
        """Send a turn of the loop. Call it before the next, which would replace the notes."""
        turn, steers = Turn.of(output), self._steers
        if steers:
            steered = steers.keys() & output.request_ids.tolist()
            turn = turn._replace(notes={i: steers[i].note for i in steered}, endings=[])
            for request_id, ending in output.endings:
                steer = steers.pop(request_id, None)
                if steer and steer.fault and ending is Ending.FAILED:
                    self._fail(request_id, steer.fault)
                else:
                    turn.endings.append((request_id, ending))
        self._send(turn)

    def _start(self, request: Request, grammar: Grammar | None) -> None:
        steer = self._steers[request.id] = Steer(request.steering, request.prompt, grammar)
        self._submit(evolve(request, steering=steer))

    def _fail(self, request_id: int, cause: object) -> None:
        message = f"response_format cannot be enforced: {cause}"
        self._send(Turn.failing(request_id, BadRequest(message, "response_format")))
