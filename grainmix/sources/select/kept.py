from grainmix.sources.select.scan import Kept as Kept
