"""The text that lookup drafters carry from one request to the next. It is only ever in memory.

A good draft makes an answer faster, and so tells its reader that the text was written before. Each owner,
such as an API key, therefore has text of its own.
"""

from collections import OrderedDict
from typing import NamedTuple

from draftline.decoding.job import Job
from draftline.drafting.drafters.earlier_answers import EarlierAnswers
from draftline.drafting.drafters.phrases import Pool
from draftline.drafting.drafters.repeats import Repeats

_MOST_OWNERS = 16


class OwnText(NamedTuple):
    phrases: Pool
    answers: EarlierAnswers


class SharedText:
    def __init__(self) -> None:
        self._owners: OrderedDict[str, OwnText] = OrderedDict()

    def of(self, job: Job) -> OwnText:
        """Returns the text of the job's owner. A job that shares no drafts gets none, and leaves none."""
        if not job.shares_drafts:
            return OwnText(Pool(), EarlierAnswers())
        own = self._owners.pop(job.owner, None) or OwnText(Pool(), EarlierAnswers())
        self._owners[job.owner] = own
        if len(self._owners) > _MOST_OWNERS:
            self._owners.popitem(last=False)
        # Under `lenient`, a draft can change the text, and one answer must not be steered towards another.
        return own._replace(answers=EarlierAnswers()) if job.settings.accept == "lenient" else own

    def keep(self, job: Job) -> None:
        """Adds the job's answer, unless the job is only set aside and will come back."""
        if job.listener.has_ended and job.shares_drafts and job.settings.drafts_with(Repeats.name):
            self.of(job).answers.add(job.history, job.prompt_length)
