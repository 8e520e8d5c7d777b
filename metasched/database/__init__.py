"""The tuning database: definitions, every measurement, and the source of each winner. It never holds a pickle."""

from metasched.database.schema import FORMAT
from metasched.database.store import DEFAULT_PATH, Database, Record, Stored, Summary, Use, Winner

__all__ = ["DEFAULT_PATH", "FORMAT", "Database", "Record", "Stored", "Summary", "Use", "Winner"]
