"""The data and the small models behind `demo://` names. They need no download."""
