"""Git's formats: patches, and the files of a repository. Nothing here runs git."""
