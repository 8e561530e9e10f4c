"""A chat service: streamed answers, a tool that waits for approval, and a Stop button.

    pip install fastapi uvicorn sse-starlette pydantic-ai-slim
    uvicorn examples.chat.web:app
    queue-runtime worker examples.chat.web:runtime --lease 3

Open http://localhost:8000, and ask for a refund of order 7. Kill the worker mid-answer and start it
again: the page drops the half answer, and shows the whole one.

It runs offline on a scripted model. For a real one, set CHAT_MODEL to a name that pydantic-ai
knows, and install that provider's extra. QUEUE_RUNTIME_URL moves it to Postgres.
"""
