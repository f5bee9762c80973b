"""The OCR and Whisper examples on their real weights, beside RapidOCR and transformers."""
