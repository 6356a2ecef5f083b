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
    entries = []
    for spec in installed().specs:
        about = {key: getattr(spec, key) for key in PluginEntry.model_fields if key != "options"}
        options = dict.fromkeys(spec.options.model_fields)
        for name, field in spec.options.model_fields.items():
            if not field.is_required():
                options[name] = to_jsonable_python(field.get_default(call_default_factory=True))
        entries.append(PluginEntry(**about, options=options))
    return PluginsDocument(plugins=entries, problems=installed().problems)


def list_profiles(name: str | None = None) -> ProfilesDocument:
    """Every shipped profile, or the one of that name."""
    shipped = shipped_profiles()
    if name is not None and name not in shipped:
        raise unknown_name("profile", name, shipped)
    entries = []
    for each in shipped if name is None else [name]:
        description, toml = load_profile(each, {}).description, shipped[each].read_text("utf-8")
        entries.append(ProfileEntry(name=each, description=description, toml=toml))
    return ProfilesDocument(profiles=entries)
