"""A Flask application whose jobs commit with its orders, and whose handlers use its session.

    pip install flask flask-sqlalchemy
    flask --app examples.flask_app run
    queue-runtime worker examples.flask_app

    curl localhost:5000/orders --json '{"email": "ada@example.com"}'
    curl localhost:5000/orders/1

It uses a SQLite file, or the database in DATABASE_URL, such as postgresql+psycopg://user@host/db.
"""

import os

from flask import Flask, current_app, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import Mapped, mapped_column

from queue_runtime import Context, Middleware, Runtime

app = Flask(__name__, instance_path=os.getcwd())
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ.get("DATABASE_URL", "sqlite:///shop.db")
app.config["SENDER"] = "shop@example.com"
db = SQLAlchemy(app)


class Order(db.Model):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str]
    receipt: Mapped[str | None]


class InAppContext(Middleware):
    """Each `def` handler has a context of its own, and so a session, as each request has."""

    scope = ()

    def in_thread(self):
        return app.app_context()


with app.app_context():
    db.create_all()
    runtime = Runtime(db.engine.url, middleware=[InAppContext()])


@runtime.task(context=True)
def write_receipt(ctx: Context, order_id: int) -> None:
    order = db.session.get_one(Order, order_id)
    order.receipt = f"From {current_app.config['SENDER']} to {order.email}"
    ctx.complete(tx=db.session)  # the receipt and the job's completion commit together
    db.session.commit()


@app.post("/orders")
def place_order():
    order = Order(email=request.json["email"])
    db.session.add(order)
    db.session.flush()  # this gives the order its id
    write_receipt.using(tx=db.session).enqueue_sync(order.id)
    if "@" not in order.email:
        return {"error": "that is not an email address"}, 400  # no commit: no order, and no job
    db.session.commit()
    return {"id": order.id}, 201


@app.get("/orders/<int:id>")
def show_order(id: int):
    return {"receipt": db.get_or_404(Order, id).receipt}
