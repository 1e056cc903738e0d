"""Speech recognisers: the Conformer, Whisper and the CTC models of transformers, with their decoding."""
