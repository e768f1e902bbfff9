"""Reading the mixture file again in a running job."""

import logging
from collections.abc import Callable

from grainmix.errors import GrainmixError
from grainmix.loader.job import Job
from grainmix.recipe.load import load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.state.mixtures import file_digest, from_text, mixture_text, secret_urls
from grainmix.storage.paths import expand

log = logging.getLogger("grainmix")


def read_file(job: Job, given: Mixture, unless_digest: str | None) -> Mixture | None:
    """Host 0 reads the file of `given` for all, as hosts may see a write at different times."""
    peers = job.hosts.peers
    if given.file is None:
        raise GrainmixError("the mixture did not come from a file. Pass update() a mixture.")

    def read() -> str:
        if peers.agree and peers.index:
            return ""
        mixture = job.completed(load_mixture(str(given.file), split=given.split))
        text = mixture_text(mixture, with_secrets=True)
        return "" if file_digest(text) == unless_digest and not secret_urls(text) else text

    text = peers.gather("a look at the mixture file", read, str)[0]
    for url in secret_urls(text):  # a renewed signature takes effect, and is no edit
        expand(url, is_renewal=True)
    is_edit = text and file_digest(text) != unless_digest
    return from_text(text, given.file, given) if is_edit else None


class Watch:
    """Checks the mixture file once in `every` steps. With None, it never checks."""

    def __init__(self, every: int | None) -> None:
        self._every, self._failure = every, ""
        self.has_looked = False
        """Whether this step's check is done. A host that retries must not run it again alone."""

    def look(self, step: int, update: Callable[[], None]) -> None:
        """Calls `update` if due. A refused edit is logged, and tried again at the next check."""
        if not self._every or step % self._every or self.has_looked:
            return
        self.has_looked = True
        try:
            update()
            self._failure = ""
        except GrainmixError as error:
            if str(error) != self._failure:
                self._failure = str(error)
                where = f"step {step:,}"
                log.warning("%s: all hosts stay on the old mixture: %s", where, error)
