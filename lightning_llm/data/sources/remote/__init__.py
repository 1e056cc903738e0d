"""Files on hubs, object stores and web servers: listing them, and fetching them whole and verified."""
