from grainmix.sources.catalog.source_files import SourceFiles

Listed = SourceFiles
