"""Lists the installed plugins and the shipped profiles."""

from pydantic_core import to_jsonable_python

from cia_cli.base.errors import unknown_name
from cia_cli.schema.documents.listings import (
    PluginEntry,
    PluginsDocument,
    ProfileEntry,
    ProfilesDocument,
)
from cia_cli.schema.profile import load_profile, shipped_profiles
from cia_cli.schema.registry import installed


def list_plugins() -> PluginsDocument:
    entries = [
        PluginEntry(
            **{key: getattr(spec, key) for key in PluginEntry.model_fields if key != "options"},
            options={
                name: None
                if field.is_required()
                else to_jsonable_python(field.get_default(call_default_factory=True))
                for name, field in spec.options.model_fields.items()
            },
        )
        for spec in installed().specs
    ]
    return PluginsDocument(plugins=entries, problems=installed().problems)


def list_profiles(name: str | None = None) -> ProfilesDocument:
    """Every shipped profile, or the one of that name."""
    shipped = shipped_profiles()
    if name is not None and name not in shipped:
        raise unknown_name("profile", name, shipped)
    entries = [
        ProfileEntry(
            name=each, description=load_profile(each, {}).description, toml=path.read_text("utf-8")
        )
        for each, path in shipped.items()
        if name in (None, each)
    ]
    return ProfilesDocument(profiles=entries)
