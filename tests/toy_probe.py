"""A whole probe in one file: it types one other word for the concept."""

from cce_engine.probes.probe import Candidate, Probe, ProbeResult


class Nickname(Probe):
    name = "nickname"

    def run(self, task):
        return ProbeResult([Candidate("nickname", "a nickname", "prompt", prompt=task.concept.prompt("galu"))])
