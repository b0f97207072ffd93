"""What proposes tokens for the decode loop to verify: n-grams, a smaller model, DFlash, or an MTP head."""
