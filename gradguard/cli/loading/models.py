"""Make a new instance of the model that a reproducer is of."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

from torch import nn

from gradguard.cli.loading.sources import PASS_MODULE, Sources
from gradguard.outputs.reproducer import blueprint, plain_data
from gradguard.outputs.reproducer.file import arguments_for, modules_of, weights_of
from gradguard.outputs.reproducer.variables import constructor_of


def named(reference: str, saved: dict[str, Any], sources: Sources) -> Any:
    """Make the model with the class or function that the user names."""
    make = sources.named(reference)
    sources.restore_settings()
    return _made_by(make, saved)


def _made_by(make: Any, saved: dict[str, Any]) -> Any:
    """Call a class or a function with those of the saved hyperparameters that it takes."""
    given = arguments_for(make, _settings(saved))
    if given is None:
        raise ValueError(f"`{make.__name__}` takes arguments that were not saved: {PASS_MODULE}")
    try:
        return make(**given)
    except Exception as error:  # the user's code may need its data; a traceback's status would say "reproduced"
        raise ValueError(f"`{make.__name__}` raised {error!r}: {PASS_MODULE}") from None


def _go_offline() -> None:
    """Turn off the Hugging Face Hub, since a saved config can name kernels or code there."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    # The Hub's client reads the variable once, at its import.
    if constants := sys.modules.get("huggingface_hub.constants"):
        vars(constants)["HF_HUB_OFFLINE"] = True


def recorded(saved: dict[str, Any], sources: Sources) -> nn.Module:
    """Make the model of the class that the reproducer names.

    Its constructor is used where that gives the saved layers, since the user may have edited it. Otherwise the model is
    rebuilt from those layers.
    """
    _go_offline()
    cls = sources.recorded(saved["model"])
    layers = saved.get("layers")
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ValueError(f"the reproducer names {saved['model']['name']!r}, which is not a torch.nn.Module class")
    sources.restore_settings()
    defaults = _unsaved_arguments(cls, _settings(saved))
    is_unedited = saved.get("constructor") == constructor_of(cls) and not sources.settings.were_edited
    # Defaults might give another model than the run's, and with no edit to try there is no need to risk that.
    prefers_the_layers = defaults and is_unedited and layers is not None
    if not prefers_the_layers:
        try:
            if not sources.is_own(sys.modules[cls.__module__].__file__):
                _refuse_chosen_arguments(cls, _settings(saved))
            model = _constructed(cls, saved)
        except ValueError:
            if layers is None:
                raise
        else:
            if defaults:
                print(
                    f"`{cls.__name__}` got its defaults for {defaults}. If the run had others, {PASS_MODULE}",
                    file=sys.stderr,
                )
            return model
    print(
        f"`{cls.__name__}` was rebuilt from its saved layers. To try an edit of a constructor, {PASS_MODULE}",
        file=sys.stderr,
    )
    assert layers is not None
    return blueprint.build(layers, saved["weights"], sources.recorded)


def _settings(saved: dict[str, Any]) -> dict[str, Any]:
    """The saved hyperparameters.

    Call once the model's code is imported: an object, such as a config, gets its class only if that is loaded.
    """
    return plain_data.decode(saved["recipe"]).get("hyperparameters", {})


def _unsaved_arguments(cls: type, settings: dict[str, Any]) -> str:
    """The constructor's parameters that would get their defaults, listed for a message; empty if there are none."""
    parameters = inspect.signature(cls).parameters.values()
    optional = [parameter.name for parameter in parameters if parameter.default is not parameter.empty]
    return ", ".join(f"`{name}`" for name in optional if name not in settings)


def _refuse_chosen_arguments(cls: type, settings: dict[str, Any]) -> None:
    """Raise `ValueError` if a library's class would get anything from the reproducer but numbers, None and a config.

    A library's constructor may load whatever a string names. Hugging Face's take a config, and load nothing.
    """
    if any(not isinstance(value, int | float | None) for name, value in settings.items() if name != "config"):
        raise ValueError(
            f"the reproducer has arguments for a library's class: pass --module {cls.__module__}:{cls.__name__} "
            "if you trust it"
        )


def _constructed(cls: type, saved: dict[str, Any]) -> nn.Module:
    """A new instance of the class. Raises `ValueError` unless the saved weights fit it."""
    model = _made_by(cls, saved)
    if hasattr(model, "configure_model") and not _has_weights_like(model, saved["weights"]):
        from gradguard.callbacks.standalone import build_layers

        build_layers(model)
    if not _has_weights_like(model, saved["weights"]):
        raise ValueError(f"a new `{cls.__name__}` has other weights than the reproducer: {PASS_MODULE}")
    return model


def _has_weights_like(model: nn.Module, saved: dict[str, Any]) -> bool:
    """Whether the model has each saved weight, with the same shape or none yet."""
    own = dict(weights_of(dict(modules_of(model))))
    return all(
        name in own and (nn.parameter.is_lazy(own[name]) or own[name].shape == saved[name].shape) for name in saved
    )
