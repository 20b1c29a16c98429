"""The entry point that TensorBoard finds."""

from __future__ import annotations

from tensorboard.plugins.base_plugin import TBContext, TBLoader, TBPlugin


class GradGuardLoader(TBLoader):
    """Imports the plugin late. An error in importing an entry point stops TensorBoard; one in `load`, only this tab."""

    def load(self, context: TBContext) -> TBPlugin:
        from gradguard.dashboard.plugin import GradGuardPlugin

        return GradGuardPlugin(context)
