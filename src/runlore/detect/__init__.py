"""What a series did. The detectors know no key and no sentence, and nothing of its scale or interval."""
