"""The labelling page's web server. It listens on loopback alone, and answers only its own page.

Every address starts with a secret token. Pictures are asked for by number, so no request can name a file.
"""

import io
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flask import Blueprint, Flask, Response, abort, jsonify, request
from werkzeug.serving import make_server

from styledg.data.decoding.images import UnreadableImage
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.listing.table_files import spelling, tidy
from styledg.runtime.errors import UserError, explain
from styledg.runtime.runs import Record
from styledg.site.labelling.session import AlreadyAnswered, Session
from styledg.site.labels.answers import CANNOT_TELL, OTHER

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


def _picture(path: Path, reading: Preprocessing, side: int) -> Response:
    try:
        image = reading.picture(path)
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


def _answer_of(posted: Any, classes: Sequence[str]) -> str:
    if posted.get("cannot_tell"):
        return CANNOT_TELL
    if isinstance(posted.get("other"), str):
        name = tidy(posted["other"])[:LONGEST_NAME]
        return next((known for known in classes if spelling(known) == spelling(name)), OTHER + (name or "unnamed"))
    if type(posted.get("class")) is not int or posted["class"] not in range(len(classes)):
        abort(400)
    return classes[posted["class"]]


def routes(task: Task, finished: threading.Event) -> Blueprint:
    page = Blueprint("page", __name__, static_folder="static")
    session = task.session
    evidence = session.evidence
    written: list[Path] = []

    def posted_unit() -> tuple[int, Any]:
        posted = request.get_json()
        if (
            not isinstance(posted, dict)
            or type(posted.get("unit")) is not int
            or not 0 <= posted["unit"] < len(evidence)
        ):
            abort(400)
        return posted["unit"], posted

    def state(first: int | None = None) -> Response:
        progress = session.progress()
        waiting = sorted(progress.waiting, key=lambda unit: unit != first)
        upcoming = [{"unit": unit, "pictures": session.rows_of(unit)} for unit in waiting[:2]]
        return jsonify(upcoming=upcoming, answered=progress.answered, left_in_round=len(waiting))

    @page.get("/")
    def index() -> Response:
        return page.send_static_file("index.html")

    @page.get("/task")
    def describe() -> Response:
        classes = [{"name": name, "examples": len(paths)} for name, paths in zip(evidence.classes, task.examples)]
        return jsonify(classes=classes, unit=evidence.unit_name, total=session.sampler.unit_count)

    @page.get("/state")
    def current() -> Response:
        return state()

    @page.post("/answer")
    def answer() -> Response:
        unit, posted = posted_unit()
        session.answer(unit, _answer_of(posted, evidence.classes))
        return state()

    @page.post("/undo")
    def undo() -> Response:
        unit, _ = posted_unit()
        session.undo(unit)
        return state(first=unit)

    @page.get("/picture/<int:row>")
    def picture(row: int) -> Response:
        if row >= len(evidence):
            abort(404)
        return _picture(session.root / evidence.names[row], evidence.reading, LARGEST_SIDE)

    @page.get("/example/<int:label>/<int:number>")
    def example(label: int, number: int) -> Response:
        if label >= len(task.examples) or number >= len(task.examples[label]):
            abort(404)
        return _picture(task.examples[label][number], replace(evidence.reading, found=None), EXAMPLE_SIDE)

    @page.get("/figures")
    def figures() -> Response:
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


def make_app(task: Task, token: str, port: int, finished: threading.Event) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = 10_000
    app.register_blueprint(routes(task, finished), url_prefix=f"/{token}")
    own_hosts = {f"{HOST}:{port}", f"localhost:{port}"}

    @app.before_request
    def refuse_strangers() -> None:
        """The Host check stops a web page whose own name has been pointed at this machine."""
        own_origin = f"http://{request.host}"
        has_token = secrets.compare_digest(request.path.split("/")[1].encode(), token.encode())
        if not has_token or request.host not in own_hosts or request.headers.get("Origin", own_origin) != own_origin:
            abort(403, "Open the address that label.py has printed. It changes each time label.py starts.")
        if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            abort(403, "Only the labelling page itself may ask this. Paste its address into the browser.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    @app.errorhandler(AlreadyAnswered)
    def already_answered(error: Exception) -> tuple[Response, int]:
        return jsonify(error="Another tab has answered that image otherwise. Its answer stays."), 409

    @app.errorhandler(UserError)
    @app.errorhandler(OSError)
    def not_done(error: Exception) -> tuple[Response, int]:
        return jsonify(error=f"That was not saved: {explain(error) or error}"), 503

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
    server = make_server(HOST, port, make_app(task, token, port, finished), threaded=True, fd=listening.fileno())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        announce(f"http://{HOST}:{port}/{token}/")
        while not finished.wait(0.5):  # A wait without an end could not be interrupted on Windows.
            pass
    finally:
        server.shutdown()
