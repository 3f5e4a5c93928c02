"""Front ends: from a NIR file or a torch module to a NIR graph."""
