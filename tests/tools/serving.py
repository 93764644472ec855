"""A server on loopback, and the parts of a request to it."""

import base64
import io
import socket
import threading
import time
from contextlib import contextmanager

import httpx2


@contextmanager
def serving(chat=None, encoder=None, retriever=None, index=None, transcriber=None, **settings):
    """Run the real server in a thread, and yield a client of it."""
    from mtmd.checkpoint.loading.loader import Loader
    from mtmd.server.library import SearchService
    from mtmd.server.listening import address_of, bind, server_for
    from mtmd.server.service import Service
    from mtmd.server.settings import Settings

    encoder, space = encoder or (chat and chat.encoder), retriever and retriever._model
    service = Service("tiny", chat, encoder, Settings(**settings), space, transcriber)
    server = server_for(service, SearchService(index, Loader(progress=False)) if index else None, quiet=True)
    with bind("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx2.Client(base_url=address_of(listener), trust_env=False, timeout=120) as client:
                client.service, client.server = service, server
                yield client
        finally:
            server.should_exit = True
            thread.join()


def openai_client(server, **options):
    import openai

    return openai.OpenAI(base_url=f"{server.base_url}/v1", api_key="none", max_retries=0, **options)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def image_part(content):
    url = (
        content if isinstance(content, str) else f"data:image/png;base64,{base64.b64encode(content).decode()}"
    )
    return {"type": "image_url", "image_url": {"url": url}}


def question(*parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"model": "any", "messages": [{"role": "user", "content": content}], "max_tokens": 8, **fields}


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def wait_until(condition):
    """The limit only keeps a fault from hanging the tests."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def connect(client, request=b"", *, receive_bytes=None):
    """Open a bare socket to the server, and send something."""
    connection = socket.socket()
    if receive_bytes:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
    connection.settimeout(60)
    connection.connect((client.base_url.host, client.base_url.port))
    connection.sendall(request)
    return connection


def raw_request(path, body, length=None):
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n".encode()
        + body
    )
