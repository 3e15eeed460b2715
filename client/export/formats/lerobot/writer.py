"""The writer of a LeRobot export.

The clips and their records are kept as in a VideoFolder, and the episodes are made from them.
Episodes and steps are numbered without gaps, so every export writes the tables afresh.
"""

from collections.abc import Iterator

from .....spec.job import Failure
from ....episodes.description import ATTACHMENT
from ....session import stop_if_cancelled
from ...samples import File, Sample, attachment_key, missing_cameras
from ...scratch import pack, unpack
from ..writer import FormatWriter, Workspace
from .dataset import FILES_PER_CHUNK, LISTS, Dataset, NewEpisode
from .episodes import restyled_episode, rollout_episode
from .videos import EpisodeVideos, camera_of, cameras_made_from, folder_of, video_path

# An episode's rows need not be neighbours in the batch, so they wait here for each other.
_SCHEMA = """
    CREATE TABLE episodes (number INTEGER PRIMARY KEY, variant UNIQUE);
    CREATE TABLE cameras (number INTEGER PRIMARY KEY, variant, sample);
    CREATE INDEX cameras_by_variant ON cameras (variant);
"""


class LeRobot(FormatWriter):
    rows_per_group = FILES_PER_CHUNK

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._scratch.create(_SCHEMA)
        self._kind: str | None = None
        self._videos = EpisodeVideos(self._destination, self._scratch)
        self._datasets: dict[str, Dataset] = {}

    def listed(self) -> Iterator[Sample]:
        for sample in super().listed():
            self._kind = self._kind or _kind_of(sample)
            yield sample

    def refusal(self, sample: Sample) -> Failure | None:
        kind = _kind_of(sample)
        if kind is None:
            message = "A LeRobot episode needs an action_mode, or a LeRobot dataset to restyle"
            if sample.camera_clips:
                message = "A LeRobot episode needs actions, and views have none; use another format"
            return Failure(code="no_actions", message=message)
        if sample.episode and not sample.recipe.get("match_input"):
            message = "Its frames are not on those of its episode; submit it with --match-input"
        elif sample.fps % 1 and not sample.episode:
            message = f"LeRobot needs whole fps, not {sample.fps:g}"
        elif self._kind not in (None, kind):
            message = f"It is {kind}, and this folder's dataset is {self._kind}; use another folder"
        else:
            self._kind = kind
            return None
        return Failure(code="other_format", message=message)

    def derived_files(self, sample: Sample) -> list[str]:
        videos = [video_path(sample, camera) for camera in cameras_made_from(sample)]
        return videos + [folder_of(sample) + name for name in LISTS]

    def write(self, group: int, samples: list[Sample]) -> list[File]:
        for sample in samples:
            key = sample.row_number, sample.variant
            self._scratch.run("INSERT OR IGNORE INTO episodes VALUES (?, ?)", *key)
            self._scratch.run("INSERT INTO cameras VALUES (?, ?, ?)", *key, pack(sample))
        return super().write(group, samples) + self._videos.make(group, samples)

    def finish(self) -> list[File]:
        super().finish()
        query = "SELECT sample FROM cameras WHERE variant = ? ORDER BY number"
        for _, variant in self._scratch.pages("episodes", "number", "variant"):
            stop_if_cancelled()
            self._add([unpack(Sample, packed) for (packed,) in self._scratch.all(query, variant)])
        return [file for dataset in self._datasets.values() for file in dataset.finish()]

    def _add(self, samples: list[Sample]) -> None:
        """Add the episode of these samples, unless the download of one of its cameras failed."""
        if samples[0].episode is None:
            for sample in samples:
                self._add_to(folder_of(sample), rollout_episode(sample, self._videos))
        elif not missing_cameras(samples):
            first = next(sample for sample in samples if sample.episode and sample.episode.is_first)
            cameras = {camera_of(sample): sample for sample in samples}
            with restyled_episode(first, cameras, self._videos, self._destination) as episode:
                self._add_to(folder_of(first), episode)

    def _add_to(self, folder: str, episode: NewEpisode) -> None:
        if folder not in self._datasets:
            self._datasets[folder] = Dataset(self._lists, folder, episode.kind)
        self._datasets[folder].add(episode)


def _kind_of(sample: Sample) -> str | None:
    """Describe what all episodes of a dataset must have in common. None if it is no episode."""
    if sample.episode:
        is_attached = attachment_key(ATTACHMENT) in sample.files
        return f"a recording with the features {sample.episode.kind}" if is_attached else None
    actions = sample.recipe.get("actions")
    if not actions:
        return None
    units = "normalised" if actions["stats"] is None else "real"
    return (
        f"{sample.width}x{sample.height} at {sample.fps:g} fps with {units} "
        f"{actions['domain_name']} actions of {actions['width']} values"
    )
