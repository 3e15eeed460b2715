"""What the declarations of all tables share."""

import sqlalchemy as sa
from sqlalchemy import Text

metadata = sa.MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "fk": "%(table_name)s_%(column_0_name)s_fkey",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
    }
)

# Ids are compared byte by byte, so that they sort by age under every locale.
Id = Text().with_variant(Text(collation="C"), "postgresql")

Json = sa.JSON(none_as_null=True)


def partial_index(name: str, *columns: str, where: str, unique: bool = False) -> sa.Index:
    rows = sa.text(where)
    return sa.Index(name, *columns, postgresql_where=rows, sqlite_where=rows, unique=unique)
