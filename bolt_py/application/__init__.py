"""A command and its files: where its time goes, training, trees and wheels, and measuring."""
