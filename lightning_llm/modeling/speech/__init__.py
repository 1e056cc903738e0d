"""The speech recogniser: its encoder, CTC, and transcription."""
