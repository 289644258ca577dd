"""The labelling page's web server. It listens on loopback alone, and answers only its own page.

Every address starts with a secret token. Pictures are asked for by number, so no request can name a file.
"""

import io
import logging
import re
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from flask import Blueprint, Flask, Response, abort, jsonify, request
from werkzeug.serving import make_server

from styledg.data.decoding.images import UnreadableImage
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.listing.table_files import spelling, tidy
from styledg.runtime.errors import UserError, explain
from styledg.runtime.runs import Record
from styledg.site.labelling.session import AnsweredMeanwhile, Review, Session
from styledg.site.labels.answers import CANNOT_TELL, OTHER
from styledg.site.labels.label_words import probably_meant

HOST = "127.0.0.1"
LARGEST_SIDE = 4096  # of a picture that is sent for zooming
EXAMPLE_SIDE = 448
LOSSLESS_PIXELS = 1_000_000  # a larger picture is sent as JPEG, since PNG would keep the person waiting
LONGEST_NAME = 80  # of another class
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
PREDICTIONS_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@dataclass(frozen=True)
class Task:
    """What the page works on, and what label.py does for it."""

    session: Session
    examples: Sequence[Sequence[Path]]  # by class
    figures: Callable[[], Record]
    finish: Callable[[], tuple[Path, list[str]]]  # writes the results; gives the page, and what to tell the person
    fitting: threading.Lock = field(default_factory=threading.Lock)  # held while the figures are worked out


def _picture(path: Path, preprocessing: Preprocessing, side: int) -> Response:
    try:
        image = preprocessing.picture(path)
    except UnreadableImage:
        abort(404)
    image.thumbnail((side, side))
    image.info.clear()  # It has been turned and converted already.
    content = io.BytesIO()
    if image.width * image.height <= LOSSLESS_PIXELS:
        image.save(content, "PNG", compress_level=1)
        return Response(content.getvalue(), mimetype="image/png")
    image.save(content, "JPEG", quality=95, subsampling=0)
    return Response(content.getvalue(), mimetype="image/jpeg")


class NearMiss(Exception):
    """The name of another class is nearly that of one of the model's."""


def _answer_of(posted: Record, classes: Sequence[str]) -> str | None:
    answer = posted.get("answer")
    if answer in (*classes, CANNOT_TELL, None):
        return answer
    if not isinstance(answer, str) or not answer.startswith(OTHER):
        abort(400)
    name = tidy(answer.removeprefix(OTHER))[:LONGEST_NAME]
    for known in classes:
        if spelling(known) == spelling(name):
            return known
    if re.search(r"[^\W_]", name) and not posted.get("sure") and (meant := probably_meant(name, classes)):
        raise NearMiss(f"Did you mean {' or '.join(meant[:3])}? Write it in full, or save this name again.")
    return OTHER + (name or "unnamed")


def routes(task: Task, finished: threading.Event) -> Blueprint:
    page = Blueprint("page", __name__, static_folder="static")
    session = task.session
    evidence = session.evidence
    written: list[Path] = []

    @page.get("/")
    def index() -> Response:
        return page.send_static_file("index.html")

    @page.get("/task")
    def describe() -> Response:
        classes = [{"name": name, "examples": len(paths)} for name, paths in zip(evidence.classes, task.examples)]
        counted = "marked images decided" if isinstance(session, Review) else f"{evidence.unit_name} labelled"
        return jsonify(classes=classes, counted=counted, reasons=dict(session.reasons))

    @page.get("/state")
    def state() -> Response:
        progress = session.progress()
        held = f"{session.file.path} cannot be written. Your answers are kept, and go into it once you close it."
        return jsonify(
            upcoming=progress.waiting[:2],
            answers=list(progress.answers.items()),
            done=progress.done,
            total=progress.total,
            notice=held if session.file.is_behind else None,
        )

    @page.post("/answer")
    def answer() -> Response:
        """`pictures` has each one's number, and its answer as the page has shown it."""
        posted = request.get_json()
        try:
            rows, was = zip(*posted["pictures"], strict=True)
        except (TypeError, KeyError, ValueError):
            abort(400)
        if not all(type(row) is int and 0 <= row < len(evidence) for row in rows):
            abort(400)
        given = _answer_of(posted, evidence.classes)
        session.answer(rows, given, was)
        return jsonify(answer=given)

    @page.get("/picture/<int:row>")
    def picture(row: int) -> Response:
        if row >= len(evidence):
            abort(404)
        return _picture(session.file.root / evidence.names[row], evidence.preprocessing, LARGEST_SIDE)

    @page.get("/example/<int:label>/<int:number>")
    def example(label: int, number: int) -> Response:
        if label >= len(task.examples) or number >= len(task.examples[label]):
            abort(404)
        return _picture(task.examples[label][number], replace(evidence.preprocessing, found=None), EXAMPLE_SIDE)

    @page.get("/figures")
    def figures() -> Response:
        with task.fitting:
            return jsonify(task.figures())

    @page.post("/finish")
    def finish() -> Response:
        predictions, said = task.finish()
        written.append(predictions)
        return jsonify(said=said)

    @page.get("/predictions")
    def predictions() -> Response:
        if not written:
            abort(404)
        response = Response(written[-1].read_bytes(), headers={"Content-Security-Policy": PREDICTIONS_POLICY})
        response.call_on_close(finished.set)
        return response

    return page


def make_app(task: Task, token: str, finished: threading.Event) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = 1_000_000
    app.register_blueprint(routes(task, finished), url_prefix=f"/{token}")

    @app.before_request
    def refuse_strangers() -> None:
        """The Host check stops a web page whose own name has been pointed at this machine. A tunnel has any port."""
        own_origin = f"http://{request.host}"
        has_token = secrets.compare_digest(request.path.split("/")[1].encode(), token.encode())
        is_local = urlsplit(own_origin).hostname in (HOST, "localhost", "::1")
        if not has_token or not is_local or request.headers.get("Origin", own_origin) != own_origin:
            abort(403, "Open the address that label.py has printed this time. Through a tunnel, change only its port.")
        if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            abort(403, "Only the labelling page itself may ask this. Paste its address into the browser.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    @app.errorhandler(AnsweredMeanwhile)
    def answered_meanwhile(error: Exception) -> tuple[Response, int]:
        return jsonify(
            error="That image has got another answer meanwhile, in another tab or in the file. It stays."
        ), 409

    @app.errorhandler(NearMiss)
    def near_miss(error: Exception) -> tuple[Response, int]:
        return jsonify(error=str(error)), 422

    @app.errorhandler(UserError)
    @app.errorhandler(OSError)
    def not_done(error: Exception) -> tuple[Response, int]:
        return jsonify(error=f"Nothing more is saved until this is mended: {explain(error) or error}"), 503

    return app


def listen(port: int) -> socket.socket:
    """Taken before the images are embedded, so that a busy port is refused at once. Port 0 is any free one."""
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on port {port} ({error}). Pass another --port, or none.") from None


def serve(task: Task, listening: socket.socket, announce: Callable[[str], None]) -> None:
    """Until the person has finished and the page of predictions has been sent."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # Its log would repeat the token with every request.
    token = secrets.token_urlsafe(24)
    port = listening.getsockname()[1]
    finished = threading.Event()
    server = make_server(HOST, port, make_app(task, token, finished), threaded=True, fd=listening.fileno())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        announce(f"http://{HOST}:{port}/{token}/")
        while not finished.wait(0.5):  # A wait without an end could not be interrupted on Windows.
            pass
    finally:
        server.shutdown()
        task.fitting.acquire()  # Python aborts if it ends while a thread is inside torch.
