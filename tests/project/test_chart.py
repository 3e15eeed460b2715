"""No pod runs here. A real kube-apiserver judges the chart, and its commands run as processes."""

import os
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import yaml

from reelq.jobs.settings import Settings
from support import programs
from support.api import bearer
from support.kubernetes import Etcd, KubeApiServer
from support.servers import free_port
from support.service import PATIENCE, until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/reelq"
CUSTOM = ("ScaledObject", "TriggerAuthentication", "ServiceMonitor")
# By default, Kubernetes gives a pod these for Services named reelq and reelq-redis.
SERVICE_LINKS = {
    f"{service}_{name}": value
    for service in ("REELQ", "REELQ_REDIS")
    for name, value in dict(
        PORT="tcp://10.0.0.1:8000",
        PORT_8000_TCP_ADDR="10.0.0.1",
        SERVICE_HOST="10.0.0.1",
        SERVICE_PORT="8000",
    ).items()
}


@pytest.fixture(scope="module")
def helm(tmp_path_factory):
    """Runs helm with the values of our guide."""
    folder, files = tmp_path_factory.mktemp("helm"), []
    guide = (ROOT / "docs/guides/kubernetes.md").read_text()
    for number, values in enumerate(re.findall(r"```yaml\n(.*?)```", guide, re.DOTALL)):
        (folder / f"{number}.yaml").write_text(values)
        files += ["--values", folder / f"{number}.yaml"]

    def run(*arguments):
        command = [programs.find("helm"), *arguments, CHART, *files]
        return subprocess.run(command, env={"HOME": str(folder)}, capture_output=True, text=True)

    return run


def render(helm, *flags):
    """The chart's objects, by kind and name."""
    rendered = helm("template", "reelq", *flags)
    assert rendered.returncode == 0, rendered.stderr
    documents = filter(None, yaml.safe_load_all(rendered.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


@pytest.fixture(scope="module")
def kubernetes():
    with Etcd() as etcd, KubeApiServer(etcd) as server:
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        server.http.patch(
            "/api/v1/namespaces/default",
            json={"metadata": {"labels": labels}},
            headers={"Content-Type": "application/merge-patch+json"},
        ).raise_for_status()
        yield server


def test_it_passes_lint_and_names_a_missing_or_misspelt_value(helm):
    assert (linted := helm("lint", "--strict")).returncode == 0, linted.stdout
    for value, words in {
        "image=": "Set image",
        "env.REELQ_STORAGE_URL=": "Set env.REELQ_STORAGE_URL",
        "pools[0].gpu=8": "gpu is not a value",
        "worker.keda.max=8": "max is not a value",
    }.items():
        assert words in helm("template", "reelq", "--set", value).stderr


def test_the_api_and_the_migration_have_their_own_image_if_one_is_named(helm):
    def images(*flags):
        objects = render(helm, "--set", "image=whole", *flags).values()
        pods = (found["spec"] for found in objects if found["kind"] in ("Deployment", "Job"))
        return sorted(pod["template"]["spec"]["containers"][0]["image"] for pod in pods)

    assert images("--set", "apiImage=light") == ["light", "light", "whole", "whole"]
    assert images("--set", "apiImage=") == ["whole"] * 4


def test_a_pool_overrides_the_workers_values_and_leaves_other_pools_alone(helm):
    own = "pools[1].gpus=0,pools[1].keda.enabled=false,pools[1].cache.hostPath.path=/models"
    objects = render(helm, "--set", own, "--set", "pools[1].runtimeClassName=nvidia")
    usual = {"cpu": 4, "memory": "32Gi", "ephemeral-storage": "20Gi"}
    first, second = (
        objects["Deployment", f"reelq-worker-{n}"]["spec"] for n in ("default", "previews")
    )
    assert ("replicas" in first, second["replicas"]) == (False, 1)
    pods = [each["template"]["spec"] for each in (first, second)]
    assert [pod["containers"][0]["resources"] for pod in pods] == [
        {"limits": {"nvidia.com/gpu": 8}, "requests": usual | {"cpu": 32, "memory": "256Gi"}},
        {"requests": usual},
    ]
    assert [[volume["name"] for volume in pod["volumes"][2:]] for pod in pods] == [["adapters"], []]
    assert [pod.get("runtimeClassName") for pod in pods] == [None, "nvidia"]
    assert [pod["volumes"][1].keys() - {"name"} for pod in pods] == [
        {"persistentVolumeClaim"},
        {"hostPath"},
    ]


def test_keda_keeps_a_pod_for_a_pool_that_is_to_be_rebound(helm):
    objects = render(helm, "--set", "pools[1].args={--rebind}")
    scaled = (objects["ScaledObject", f"reelq-worker-{name}"] for name in ("default", "previews"))
    assert [found["spec"]["minReplicaCount"] for found in scaled] == [0, 1]


def test_a_real_api_server_accepts_it(helm, kubernetes):
    documents = [each for (kind, _), each in render(helm).items() if kind not in CUSTOM]
    assert sorted(each["kind"] for each in documents) == [*["Deployment"] * 3, "Job", "Service"]
    for document in documents:
        answer = kubernetes.create(document)
        assert (answer.status_code, answer.headers.get("warning")) == (201, None), answer.text
    assert kubernetes.create(documents[0] | {"spec": {"misspelt": 1}}).status_code == 400


@pytest.mark.skipif("TEST_CRDS" not in os.environ, reason="needs a folder of CRDs in TEST_CRDS")
def test_a_real_api_server_accepts_the_objects_of_keda_and_prometheus(helm, kubernetes):
    for path in Path(os.environ["TEST_CRDS"]).glob("*.yaml"):
        # PyYAML refuses a bare =, which the ServiceMonitor's CRD has in a list.
        crd = yaml.safe_load(re.sub(r"- =$", '- "="', path.read_text(), flags=re.MULTILINE))
        kubernetes.create(crd).raise_for_status()
    documents = [each for (kind, _), each in render(helm).items() if kind in CUSTOM]
    assert {each["kind"] for each in documents} == set(CUSTOM)
    for document in documents:
        broken = document | {"spec": document["spec"] | {"misspelt": 1}}
        until(lambda broken=broken: kubernetes.create(broken).status_code == 400, "the CRD")
        assert (answer := kubernetes.create(document)).status_code == 201, answer.text


class Pod:
    """Does for one container what a kubelet would, on loopback and on a free port."""

    def __init__(self, site, workload, secrets, port):
        spec = workload["spec"]["template"]["spec"]
        (self.container,), self.port = spec["containers"], port
        self.grace_seconds = spec.get("terminationGracePeriodSeconds")
        env = dict(secrets[self.container["envFrom"][0]["secretRef"]["name"]])
        for each in self.container["env"]:
            source = each.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                env[each["name"]] = secrets[secret["name"]][secret["key"]]
            else:
                env[each["name"]] = "the-pod" if "fieldRef" in source else each["value"]
        known = {f"REELQ_{name.upper()}" for name in Settings.model_fields}
        assert {name for name in env if name.startswith("REELQ_")} <= known
        here = {f"$({name})": value for name, value in env.items()} | {"0.0.0.0": "127.0.0.1"}
        here |= {str(each["containerPort"]): str(port) for each in self.container.get("ports", ())}
        arguments = self.container["args"]
        for theirs, ours in here.items():
            arguments = [argument.replace(theirs, ours) for argument in arguments]
        self.env, self.process = env, site.run(*arguments, **env, **SERVICE_LINKS)

    def passes(self, probe):
        request = self.container[f"{probe}Probe"]["httpGet"]
        assert request["port"] == self.container["ports"][0]["name"]
        assert self.process.running, self.process.log
        try:
            url = f"http://127.0.0.1:{self.port}{request['path']}"
            return httpx.get(url, trust_env=False, timeout=PATIENCE).is_success
        except httpx.TransportError:
            return False


def test_its_commands_settings_and_probes_work_as_plain_processes(helm, new_site):
    site = new_site("cluster")
    given = {
        name: site.env.pop(name) for name in list(site.env) if name.startswith(("REELQ_", "AWS_"))
    }
    del given["REELQ_DATA_DIR"]
    values = f"env.REELQ_STORAGE_URL={given.pop('REELQ_STORAGE_URL')},pools[1].model=random:tiny"
    objects, secrets = (
        render(helm, "--set", values),
        {"reelq": given, "reelq-admin": {"key": "first"}},
    )

    assert Pod(site, objects["Job", "reelq-migrate"], secrets, None).process.exit_status() == 0
    api = Pod(site, objects["Deployment", "reelq-api"], secrets, site.port)
    until(lambda: api.passes("startup") and api.passes("liveness") and api.passes("readiness"))
    site.http.headers.update(bearer("first"))
    monitor = site.http.post("/admin/keys", json={"admin": True, "read_only": True}).json()["key"]
    secrets["reelq-monitor"] = {"key": monitor}

    def read_with(reference, path):
        key = secrets[reference["name"]][reference["key"]]
        return site.http.get(path, headers=bearer(key)).raise_for_status()

    def demand():
        (trigger,) = objects["ScaledObject", "reelq-worker-previews"]["spec"]["triggers"]
        authentication = objects["TriggerAuthentication", trigger["authenticationRef"]["name"]]
        url = urlsplit(trigger["metadata"]["url"])
        assert (
            url.netloc
            == f"reelq.default.svc:{objects['Service', 'reelq']['spec']['ports'][0]['port']}"
        )
        answer = read_with(authentication["spec"]["secretTargetRef"][0], url.path)
        return answer.json()[trigger["metadata"]["valueLocation"]]

    assert demand() == 1
    worker = Pod(site, objects["Deployment", "reelq-worker-previews"], secrets, free_port())
    assert "REELQ_ADMIN_KEY" not in worker.env
    assert worker.grace_seconds >= float(worker.env["REELQ_GRACE_SECONDS"]) + 15
    until(lambda: worker.passes("startup") and worker.passes("readiness"))
    assert [each["name"] for each in site.http.get("/admin/workers").json()["data"]] == ["the-pod"]
    assert demand() == 0

    job = site.running(site.submit(num_inference_steps=200, pool="previews"))
    (rank,) = worker.process.ranks
    rank.suspend()  # This holds the job while the pod is told to stop.
    worker.process.process.terminate()
    until(lambda: not worker.passes("readiness"))
    assert worker.passes("liveness") and demand() == 1
    rank.resume()
    assert worker.process.exit_status() == 0 and site.get(job)["status"] == "succeeded"
    assert api.passes("readiness") and demand() == 0

    (endpoint,) = objects["ServiceMonitor", "reelq"]["spec"]["endpoints"]
    metrics = read_with(endpoint["authorization"]["credentials"], endpoint["path"]).text
    assert 'reelq_workers_lost{pool="previews"} 0.0' in metrics
