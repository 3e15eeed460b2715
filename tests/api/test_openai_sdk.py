import base64
import io

import openai
import pytest
from PIL import Image

from support.samples import frames_of, image
from support.service import HELD
from support.service_fixtures import cluster_is_slow

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
embedded = pytest.mark.parametrize("deployment", ["embedded"])

TINY = dict(num_inference_steps=2, num_frames=5)


@pytest.fixture
def client(live):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{live.url}/v1", api_key="anything", http_client=http) as client:
        yield client


@cluster_is_slow
def test_create_and_poll_download_and_delete(client, live):
    extras = {"guardrails": False, "guidance_interval": [100, 900], "flow_shift": 3}
    video = client.videos.create_and_poll(
        model=client.models.list().data[0].id,
        prompt="A cart rolls",
        seconds="4",
        size="32x48",
        input_reference=("start.png", image()),
        poll_interval_ms=50,
        extra_body={"fps": 2, "flow_shift": 5, "extra_params": extras},
    )
    assert (video.status, video.progress, video.size) == ("completed", 100, "32x48")
    assert (video.model, video.seconds, video.error) == ("random:tiny", "4", None)
    assert extras.items() <= live.get({"id": video.id})["request"].items()
    assert frames_of(client.videos.download_content(video.id).read()).shape == (9, 48, 32, 3)
    with pytest.raises(openai.BadRequestError, match="variant"):
        client.videos.download_content(video.id, variant="thumbnail")
    assert client.videos.delete(video.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.videos.retrieve(video.id)


@pytest.mark.parametrize("order", ["desc", "asc"])
@cluster_is_slow
def test_paging_misses_nothing_even_while_deleting(client, order):
    made = [client.videos.create(prompt="Paged", extra_body=TINY).id for _ in range(5)]
    seen = []
    for video in client.videos.list(limit=2, order=order):
        if video.id in made:
            seen.append(client.videos.delete(video.id).id)
    assert seen == (made if order == "asc" else made[::-1])


@embedded
def test_a_job_without_a_clip_is_polled_as_failed_with_a_string_code(client, live):
    video = client.videos.create(prompt="Long", extra_body=HELD)
    with pytest.raises(openai.NotFoundError, match="ask again"):
        client.videos.download_content(video.id)
    live.running({"id": video.id})
    assert client.videos.retrieve(video.id).status == "in_progress"
    live.http.post(f"/jobs/{video.id}/cancel")
    video = client.videos.poll(video.id)
    assert (video.status, video.error.code) == ("failed", "cancelled")
    with pytest.raises(openai.UnprocessableEntityError):
        client.videos.download_content(video.id)


@embedded
def test_images_generate(client, live):
    answer = client.images.generate(prompt="A cart", n=2, size="48x32", quality="high")
    pictures = [Image.open(io.BytesIO(base64.b64decode(entry.b64_json))) for entry in answer.data]
    assert [picture.size for picture in pictures] == [(48, 32)] * 2 and pictures[0] != pictures[1]
    assert answer.warnings == ["quality is not a field of reelq, and was ignored"]
    (linked,) = client.images.generate(prompt="A cart", size="auto", response_format="url").data
    assert Image.open(io.BytesIO(live.http.get(linked.url).content)).size == (64, 64)
    with pytest.raises(openai.BadRequestError, match="n: 11 is not allowed"):
        client.images.generate(prompt="A cart", n=11)


@embedded
def test_our_webhooks_unwrap(client, live, receiver):
    video = client.videos.create(prompt="A cart", extra_body=TINY | {"webhook_url": receiver.url})
    sent, secret = receiver.wait_for(1), live.http.get("/webhooks/secret").json()["secret"]
    event = client.webhooks.unwrap(sent.body, sent.headers, secret=secret)
    assert (event.type, event.data.id) == ("job.succeeded", video.id)
    with pytest.raises(openai.InvalidWebhookSignatureError):
        client.webhooks.unwrap(sent.body + b" ", sent.headers, secret=secret)


@embedded
def test_what_to_call_in_place_of_videos_sync(client):
    assert not hasattr(client.videos, "sync")
    form = {"Content-Type": "multipart/form-data"}
    clip = client.post(
        "/videos/sync", body={"prompt": "A cart"}, cast_to=bytes, options={"headers": form}
    )
    assert len(frames_of(clip)) == 9
