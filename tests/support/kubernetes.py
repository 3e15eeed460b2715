"""A real kube-apiserver and its etcd on loopback. With no kubelet, they run no pod."""

import json
import secrets
import ssl

import httpx

from . import programs
from .servers import Server, free_port
from .tls import certificate


class Etcd(Server):
    def __init__(self):
        super().__init__()
        self.url, self._peers = (f"http://127.0.0.1:{port}" for port in (self.port, free_port()))

    def command(self):
        flags = {"listen-client-urls": self.url, "advertise-client-urls": self.url}
        flags |= {"listen-peer-urls": self._peers, "initial-advertise-peer-urls": self._peers}
        flags["initial-cluster"] = f"default={self._peers}"
        return [programs.find("etcd"), *(f"--{name}={value}" for name, value in flags.items())]

    def probe(self):
        httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()


class KubeApiServer(Server):
    def __init__(self, etcd):
        super().__init__()
        self._etcd, url, token = etcd, f"https://127.0.0.1:{self.port}", secrets.token_hex(16)
        self._certificate, self._key = certificate(self.folder)
        (self.folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self._certificate),
            trust_env=False,
            timeout=60,
        )
        cluster = {"server": url, "certificate-authority": str(self._certificate)}
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.kubeconfig = self.folder / "kubeconfig"
        self.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))

    def command(self):
        flags = {
            "etcd-servers": self._etcd.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": self.port,
            "tls-cert-file": self._certificate,
            "tls-private-key-file": self._key,
            "token-auth-file": "tokens.csv",
            "service-account-issuer": "test",
            "service-account-key-file": self._certificate,
            "service-account-signing-key-file": self._key,
            "service-cluster-ip-range": "10.0.0.0/24",
        }
        return [programs.find("kube-apiserver"), *(f"--{k}={v}" for k, v in flags.items())]

    def probe(self):
        self.http.get("/readyz").raise_for_status()
        self.http.get("/api/v1/namespaces/default").raise_for_status()

    def create(self, document):
        """The server's answer. It refuses unknown fields."""
        version, kind = document["apiVersion"], document["kind"].lower()
        root = "/api/v1" if version == "v1" else f"/apis/{version}"
        scope = "" if kind == "customresourcedefinition" else "/namespaces/default"
        path = f"{root}{scope}/{kind}s"
        return self.http.post(path, json=document, params={"fieldValidation": "Strict"})

    def close(self):
        self.http.close()
        super().close()
