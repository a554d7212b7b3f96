"""The grammar of oneDNN's benchdnn: command lines and batch files, read into problems."""
