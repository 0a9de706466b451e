-- Exceptions and collections. GHC keeps a table in front of each piece of code.
import Control.Exception
import Control.Monad
import System.Environment
import System.Mem

{-# NOINLINE step #-}
step :: Int -> Int -> Int
step x rare
  | x `mod` 97 == 0 = throw Overflow
  | x `mod` 1009 == rare = error (show x)
  | otherwise = length (show (product [1 .. toInteger (x `mod` 50)]))

main :: IO ()
main = do
  rare <- read . head <$> getArgs
  let handlers =
        [ Handler (\e -> return (length (show (e :: ArithException))))
        , Handler (\(ErrorCall text) -> performGC >> return (length text))
        ]
      add total x = (total +) <$!> (evaluate (step x rare) `catches` handlers)
  foldM add 0 [1 .. 20000] >>= print
