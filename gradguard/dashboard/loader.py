"""The entry point that TensorBoard finds."""

from __future__ import annotations

from tensorboard.plugins.base_plugin import TBContext, TBLoader, TBPlugin


class GradGuardLoader(TBLoader):
    """An error in importing an entry point stops TensorBoard. One in `load` costs only this tab."""

    def load(self, context: TBContext) -> TBPlugin:
        from gradguard.dashboard.plugin import GradGuardPlugin

        return GradGuardPlugin(context)
