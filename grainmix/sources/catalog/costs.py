from grainmix.sources.catalog.checks import costly_shuffles as costly_shuffles
