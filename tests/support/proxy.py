"""A TCP proxy on loopback whose connections can go silent, as they do in a failover."""

import contextlib
import socket
import socketserver
import threading


class TcpProxy(socketserver.ThreadingTCPServer):
    """Stands before the server on `upstream_port`. `url_for` gives the address to use instead.

    A silent connection stays open and acknowledges what it is sent, but passes nothing on in
    either direction, not even the end of the connection.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Link)
        self.upstream_port = upstream_port
        self.port = self.server_address[1]
        self.links = set()
        self.silence_new = False
        """While this is true, new connections are silent too, as those to a frozen server are."""
        self.silence_at = None
        """Bytes. A connection goes silent as soon as its client sends them."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def url_for(self, url):
        return url.replace(f":{self.upstream_port}/", f":{self.port}/")

    def silence(self):
        """Make the connections that are open now silent for good. New ones work."""
        for link in list(self.links):
            link.silent = True

    def client_ports(self, upstream_ports):
        """The clients' own ports, for connections that the server sees coming from these."""
        return {link.client_address[1] for link in list(self.links) if link.port in upstream_ports}

    def server_close(self):
        self.shutdown()
        for link in list(self.links):
            link.end()
        super().server_close()


class _Link(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        self.silent, self._ended = proxy.silence_new, threading.Event()
        address = "127.0.0.1", proxy.upstream_port
        with contextlib.suppress(OSError), socket.create_connection(address) as self._upstream:
            self.port = self._upstream.getsockname()[1]
            proxy.links.add(self)
            threading.Thread(
                target=self._pump, args=(self._upstream, self.request), daemon=True
            ).start()
            self._pump(self.request, self._upstream)
            self._ended.wait()
        proxy.links.discard(self)

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                trigger = self.server.silence_at
                if trigger and source is self.request and trigger in data:
                    self.silent = True
                if not self.silent:
                    target.sendall(data)
        if not self.silent:
            self.end()

    def end(self):
        for side in (self.request, self._upstream):
            with contextlib.suppress(OSError):
                side.shutdown(socket.SHUT_RDWR)
        self._ended.set()
