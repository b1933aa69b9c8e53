"""CCE's entry point for ComfyUI."""

if __package__:  # pytest imports this file with no package around it
    from .nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
    from .nodes.host.routes import add_routes

    add_routes()
    WEB_DIRECTORY = "web"
    __all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]
