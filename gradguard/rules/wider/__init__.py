"""How the rule Wider runs code in a wider type than it was written for."""
